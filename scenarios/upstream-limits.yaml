description: >-
  Names that no cache has seen meet two limits on forwarding: an upstream resolver that takes 1,024 packets a second
  from each node, as AWS's does, and dnsmasq's 150 slots in front of a slow one.
pod:
  namespace: shop
  options: [timeout:2]
load:
  rate: 250
  duration: 5s
names:
  - {name: cart, weight: 1}
  - {name: "{unique}.cdn.example.org", weight: 9}
lab:
  node_search: [corp.example, eu.compute.example]
  cluster_dns: {forward_max: 10000}
variants:
  - name: packet-limit
    description: The node's two search domains triple what is forwarded.
    lab: &limit {faults: {upstream-limit: 1024}}
  - {name: packet-limit-final-dot, lab: *limit, pod: {final_dot: true}}
  - name: slots-150
    description: The embedded server stands in where dnsmasq is not installed.
    pod: {final_dot: true}
    lab:
      cache: {server: [dnsmasq, embedded], forward_max: 150}
      faults: &slow {delay: {at: upstream, by: 500ms}}
  - name: slots-1500
    pod: {final_dot: true}
    lab:
      cache: {server: [dnsmasq, embedded], forward_max: 1500}
      faults: *slow
