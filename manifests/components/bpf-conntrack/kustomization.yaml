# Lets BPF drop denied UDP too where conntrack is a module, as on nearly every distribution. The
# daemon uses CAP_SYS_ADMIN to open that module's BTF, and gives it up before it reads any input.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target:
    kind: DaemonSet
    name: kube-sluice
  patch: |-
    - op: add
      path: /spec/template/spec/containers/0/securityContext/capabilities/add/-
      value: SYS_ADMIN
