description: >-
  The cloud's resolver ignores sources outside the nodes' subnet, so external names fail from pods and from cluster
  DNS alike. Masquerade helps only if it covers the resolver's address.
pod:
  namespace: shop
  options: [timeout:2]
load:
  rate: 100
  duration: 5s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
lab:
  faults:
    upstream-subnet-only: true
variants:
  - {name: direct, description: "Pods' own addresses reach the resolver."}
  - name: pod-asks-resolver
    description: With dnsPolicy Default the pod asks the resolver itself, about every name, and hears nothing.
    pod: {dns_policy: Default}
  - {name: masquerade-except, description: "10.0.0.0/8 is left alone, and the resolver is inside it."}
  - {name: masquerade-upstream, description: "Only traffic to the resolver takes the node's address."}
