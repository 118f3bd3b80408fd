description: >-
  A busy neighbour fills the node's real conntrack table for a few seconds, and new flows are dropped. Then lookups
  alone fill an imitated table of 1,000 entries, with a shorter UDP timeout and a node-local cache against it.
pod:
  namespace: shop
  options: [timeout:2]
load:
  rate: 200
  duration: 10s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
variants:
  - {name: real-table, base: direct, lab: &real {faults: {full-conntrack: {start: 2s, end: 8s}}}}
  - {name: real-table-nodelocal, base: nodelocal, lab: *real}
  - {name: small-table, base: direct, lab: &small {faults: {small-conntrack: 1000}}}
  - {name: small-table-short-timeout, base: direct, lab: {<<: *small, udp_timeout: 1s}}
  - {name: small-table-nodelocal, base: nodelocal, lab: *small}
