apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sourcerangepolicies.kube-sluice.dev
  labels:
    app.kubernetes.io/name: kube-sluice
spec:
  group: kube-sluice.dev
  scope: Cluster
  names:
    kind: SourceRangePolicy
    listKind: SourceRangePolicyList
    plural: sourcerangepolicies
    singular: sourcerangepolicy
    shortNames: [srp]
    categories: [kube-sluice]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Deny, type: string, jsonPath: .spec.deny}
        - {name: Allow, type: string, jsonPath: .spec.allow}
        - {name: Default allow, type: string, jsonPath: .spec.defaultAllow}
        - {name: Rate limit, type: integer, jsonPath: .spec.sourceRateLimit, priority: 1}
        - {name: Connection limit, type: integer, jsonPath: .spec.sourceConnectionLimit, priority: 1}
        - {name: Scope, type: string, jsonPath: .spec.scope}
        - {name: Action, type: string, jsonPath: .spec.action}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Applies SourceRangeLists and limits to the Services that it selects. No annotation of a Service lifts it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                namespaceSelector:
                  description: Selects Services by the labels of their Namespace. Absent means all.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties:
                        type: string
                        maxLength: 63
                        pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$'
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values, and Exists and DoesNotExist take none
                        properties:
                          key:
                            type: string
                            maxLength: 317
                            pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'
                          operator:
                            type: string
                            enum: [In, NotIn, Exists, DoesNotExist]
                          values:
                            type: array
                            items:
                              type: string
                              maxLength: 63
                              pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$'
                serviceSelector:
                  description: Selects Services by their own labels, which their authors control. Absent means all.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties:
                        type: string
                        maxLength: 63
                        pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$'
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values, and Exists and DoesNotExist take none
                        properties:
                          key:
                            type: string
                            maxLength: 317
                            pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'
                          operator:
                            type: string
                            enum: [In, NotIn, Exists, DoesNotExist]
                          values:
                            type: array
                            items:
                              type: string
                              maxLength: 63
                              pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$'
                deny:
                  description: A source in one of these lists is refused, whatever the Service says.
                  type: array
                  maxItems: 32
                  items:
                    type: string
                    maxLength: 253
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                allow:
                  description: A source must be in one of these lists. A Service can only narrow that.
                  type: array
                  maxItems: 32
                  items:
                    type: string
                    maxLength: 253
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                defaultAllow:
                  description: As allow, but only where no allow list of the Service itself is enforced.
                  type: array
                  maxItems: 32
                  items:
                    type: string
                    maxLength: 253
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                except:
                  description: The policy does not judge a source in one of these lists, such as a load balancer's probes.
                  type: array
                  maxItems: 16
                  items:
                    type: string
                    maxLength: 253
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                sourceRateLimit:
                  description: New connections a second from one source to one Service, on each node, with a burst of twice that.
                  type: integer
                  minimum: 1
                  maximum: 100000
                sourceConnectionLimit:
                  description: Open connections from one source to one Service, on each node.
                  type: integer
                  minimum: 1
                  maximum: 100000
                ports:
                  description: The ports of a Service that it guards, with their NodePorts. Absent means all.
                  type: array
                  maxItems: 256
                  items:
                    type: object
                    required: [port]
                    x-kubernetes-validations:
                      - rule: "!has(self.endPort) || self.endPort >= self.port"
                        message: endPort must not be below port
                    properties:
                      port:
                        description: A Service's `port`, and neither its targetPort nor its nodePort.
                        type: integer
                        minimum: 1
                        maximum: 65535
                      endPort:
                        description: Makes it a range, up to and including this port.
                        type: integer
                        minimum: 1
                        maximum: 65535
                      protocol:
                        description: Absent means every protocol.
                        type: string
                        enum: [TCP, UDP, SCTP]
                scope:
                  description: With all, it guards every way in from outside. With load-balancer, only load-balancer IPs.
                  type: string
                  enum: [load-balancer, all]
                  default: all
                action:
                  description: With audit, it counts what it would drop, and drops nothing.
                  type: string
                  enum: [enforce, audit]
                  default: enforce
