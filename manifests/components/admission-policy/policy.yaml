# An update is judged only on the values that it changes, so a Service with an older fault can
# still be edited, repaired and deleted. Weights on EndpointSlices are not judged: a controller copies
# them from Endpoints, and refusing its writes would cut the Service off.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kube-sluice-source-ranges
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [CREATE, UPDATE]
      # A write to the status can change annotations too.
      resources: [services, services/status]
  variables:
  - name: now
    expression: object.metadata.?annotations.orValue({})
  - name: before
    expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  - name: changed
    expression: >-
      variables.now.filter(key, !(key in variables.before) || variables.before[key] != variables.now[key])
  # The entries of each range annotation, before and now. The deny list may be a pasted feed, whose
  # entries also end at the end of a line, and whose comments start at # or ;.
  - name: entries
    expression: >-
      [variables.before, variables.now].map(annotations, {
        'service.beta.kubernetes.io/load-balancer-source-ranges':
          annotations[?'service.beta.kubernetes.io/load-balancer-source-ranges'].orValue('').split(','),
        'kube-sluice/deny-source-ranges':
          annotations[?'kube-sluice/deny-source-ranges'].orValue('').findAll(r'[#;][^\r\n]*|[^,#;\r\n\x{feff}]+')
      })
  # The entries that are not plainly right. This test is cheap, so that a long list fits CEL's budget.
  - name: doubtful
    expression: >-
      ['kube-sluice/deny-source-ranges', 'service.beta.kubernetes.io/load-balancer-source-ranges']
        .filter(key, key in variables.changed && variables.now[key].trim() != '')
        .map(key, {key: variables.entries[1][key].filter(entry,
          !isCIDR(entry.trim())
          && !(key == 'kube-sluice/deny-source-ranges' && (
            entry.startsWith(';') || entry.startsWith('#') || isIP(entry.trim())
            || entry.findAll(r'\S+').all(word, isCIDR(word)))))})
  # kube-sluice also takes leading zeros and IPv4-mapped ranges, which isCIDR refuses. So an entry
  # gets a second try without its leading zeros, and with a mapped prefix made an ordinary one.
  - name: badRanges
    expression: >-
      variables.doubtful.map(found, found.map(key, {key: found[key].filter(entry,
          ![entry.trim().lowerAscii().findAll(r'[1-9a-f][0-9a-f]*|0\b|[^0]').join('').replace('ffff', 'fffe')].all(plain,
            isCIDR(plain)
            || key == 'kube-sluice/deny-source-ranges' && (isIP(plain) || plain.findAll(r'\S+').all(word, isCIDR(word))))
          && !(key in variables.before && variables.entries[0][key].exists(old, old.trim() == entry.trim())))})[0])
        .filter(found, found.exists(key, size(found[key]) > 0))
  # kube-sluice reads more spellings than CEL does, so only what can be none of them is refused.
  - name: badPeriodKeys
    expression: >-
      ['kube-sluice/slow-start', 'kube-sluice/drain-timeout']
        .filter(key, key in variables.changed && !variables.now[key].matches(r'(?i)^[^-]*[1-9][0-9.,]*\s*[a-z:]'))
  - name: badListKeys
    expression: >-
      ['kube-sluice/allow-lists', 'kube-sluice/deny-lists']
        .filter(key, key in variables.changed && variables.now[key].trim() != '')
        .filter(key, ![variables.now[key].findAll(r'[^,\n]+').map(name, name.trim()).filter(name, name != '')].all(names,
          size(names) > 0 && size(names) <= 32
          && names.all(name, size(name) <= 253 && name.matches(r'^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'))))
  - name: badLimitKeys
    expression: >-
      ['kube-sluice/source-rate-limit', 'kube-sluice/source-connection-limit']
        .filter(key, key in variables.changed && !variables.now[key].trim().matches(r'^\+?0*([1-9][0-9]{0,4}|100000)$'))
  # Cilium's annotation counts only where ours is absent.
  - name: balancingKey
    expression: "'kube-sluice/load-balancing' in variables.now ? 'kube-sluice/load-balancing' : 'service.cilium.io/lb-algorithm'"
  - name: shares
    expression: >-
      variables.now['kube-sluice/split'].findAll(r'[^,\n]+').filter(share, share.trim() != '')
        .map(share, share.split('=').map(part, part.trim()))
  validations:
  - expression: size(variables.badRanges) == 0
    messageExpression: >-
      variables.badRanges.map(found, found.map(key,
        'metadata.annotations[' + key + ']: ' + strings.quote(found[key][0].trim().find('(?s)^.{0,80}')))[0]).join(', ')
      + ' is not a CIDR range; write ranges such as 192.0.2.0/24 or 2001:db8::1/128, with commas between them'
    message: >-
      an annotation holds an entry that is not a CIDR range; write ranges such as 192.0.2.0/24 or
      2001:db8::1/128, with commas between them
  # The API server itself refuses an invalid entry in the field, before any policy runs.
  - expression: >-
      size(object.spec.?loadBalancerSourceRanges.orValue([])) <= 50000
      || (oldObject != null && oldObject.spec.?loadBalancerSourceRanges == object.spec.?loadBalancerSourceRanges)
    message: spec.loadBalancerSourceRanges may hold at most 50000 ranges
  - expression: >-
      !('kube-sluice/source-ranges-scope' in variables.changed)
      || variables.now['kube-sluice/source-ranges-scope'] in ['load-balancer', 'all']
    message: metadata.annotations[kube-sluice/source-ranges-scope] must be load-balancer or all
  - expression: >-
      !('kube-sluice/source-ranges-action' in variables.changed)
      || variables.now['kube-sluice/source-ranges-action'] in ['enforce', 'audit']
    message: metadata.annotations[kube-sluice/source-ranges-action] must be enforce or audit
  - expression: >-
      !('kube-sluice/source-ranges-ports' in variables.changed)
      || variables.now['kube-sluice/source-ranges-ports'].findAll(r'[^,\n]+').map(item, item.trim()).all(item,
        item == '' || item.contains('/') && 'kube-sluice/port-ranges' in variables.now
        || object.spec.?ports.orValue([]).exists(port,
          port.?name.orValue('') == item || item.matches(r'^[0-9]{1,5}$') && int(item) == port.port))
    message: >-
      metadata.annotations[kube-sluice/source-ranges-ports] must be names or numbers of the Service's
      ports, or its port ranges, with commas between them
  - expression: >-
      !('service.cilium.io/src-ranges-policy' in variables.changed)
      || variables.now['service.cilium.io/src-ranges-policy'] in ['allow', 'deny']
    message: metadata.annotations[service.cilium.io/src-ranges-policy] must be allow or deny
  - expression: size(variables.badListKeys) == 0
    messageExpression: >-
      'metadata.annotations[' + variables.badListKeys[0] + '] must be the names of up to 32 SourceRangeLists, with commas between them'
  - expression: size(variables.badLimitKeys) == 0
    messageExpression: "'metadata.annotations[' + variables.badLimitKeys[0] + '] must be a whole number from 1 to 100000'"
  - expression: >-
      !('kube-sluice/syn-cookies' in variables.changed)
      || variables.now['kube-sluice/syn-cookies'] in ['auto', 'on', 'off']
    message: metadata.annotations[kube-sluice/syn-cookies] must be auto, on or off
  - expression: >-
      !(variables.balancingKey in variables.changed)
      || variables.now[variables.balancingKey] in ['random', 'round-robin', 'least-connections', 'source-hash', 'maglev']
    messageExpression: "'metadata.annotations[' + variables.balancingKey + '] must be random, round-robin, least-connections, source-hash or maglev'"
  - expression: >-
      !('kube-sluice/failover' in variables.changed) || variables.now['kube-sluice/failover'] in ['on', 'off']
    message: metadata.annotations[kube-sluice/failover] must be on or off
  - expression: size(variables.badPeriodKeys) == 0
    messageExpression: "'metadata.annotations[' + variables.badPeriodKeys[0] + '] must be a length of time, such as 30s'"
  - expression: >-
      !('kube-sluice/port-ranges' in variables.changed)
      || [variables.now['kube-sluice/port-ranges'].findAll(r'[^,\n]+').filter(item, item.trim() != '')].all(items,
        size(items) <= 16 && items.all(item,
          item.matches(r'(?i)^\s*[0-9]{1,5}\s*(-\s*[0-9]{1,5}\s*)?/\s*(tcp|udp|sctp)\s*$')
          && [item.findAll(r'[0-9]+').map(port, int(port))].all(ports,
            0 < ports[0] && ports[0] <= ports[size(ports) - 1] && ports[size(ports) - 1] <= 65535)))
    message: >-
      metadata.annotations[kube-sluice/port-ranges] must be up to 16 ranges, such as
      8000-20000/UDP,5060-5061/TCP
  - expression: >-
      !('kube-sluice/split' in variables.changed)
      || size(variables.shares) <= 16 && variables.shares.all(share,
        size(share) == 2 && share[0].matches(r'^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
        && share[1].matches(r'^\+?0*[0-9]{1,5}$') && int(share[1]) <= 65535
        && variables.shares.exists_one(other, other[0] == share[0]))
    message: >-
      metadata.annotations[kube-sluice/split] must name up to 16 Services, once each, with weights from
      0 to 65535, such as web-stable=95,web-canary=5
