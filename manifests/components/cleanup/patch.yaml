- op: add
  path: /spec/template/spec/initContainers
  value:
  - name: cleanup
    image: kube-sluice
    args: [--cleanup]
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop: [ALL]
        add: [NET_ADMIN]
    volumeMounts:
    - {name: xtables-lock, mountPath: /run/xtables.lock}
# A DaemonSet's pod may not end, so this one idles, and is ready once its node is clean.
- op: replace
  path: /spec/template/spec/containers
  value:
  - name: done
    image: registry.k8s.io/pause:3.10
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop: [ALL]
- op: add
  path: /spec/template/spec/automountServiceAccountToken
  value: false
