description: >-
  A DNS replica dies, and conntrack entries that lead to it outlive its place in the Service. Then the node-local cache
  restarts, with and without the Service as a second nameserver.
pod:
  namespace: shop
  options: [timeout:2]
load:
  rate: 250
  duration: 10s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
lab:
  pods: 1 # one busy client, which soon reuses a source port
variants:
  - name: stale-entries
    lab: {faults: {replica-dies: {start: 4s, noticed_after: 0.5s}}}
  - name: flushed-entries
    description: kube-proxy removes the entries, as it should.
    lab: {faults: {replica-dies: {start: 4s, noticed_after: 0.5s, flush: true}}}
  - name: cache-restarts
    base: nodelocal
    lab: &restart {faults: {restart: {server: cache, start: 4s, end: 6s}}}
  - name: second-nameserver
    base: nodelocal
    lab: {<<: *restart, nameservers: [cache, service]}
