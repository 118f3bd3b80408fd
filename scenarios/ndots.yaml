description: >-
  What the search list costs an external name with ndots 5, against ndots 2, a final dot and a cache in the
  application. External names are CNAME chains, and the node adds a search domain.
pod:
  namespace: shop
load:
  rate: 200
  duration: 6s
names:
  - {name: cart, weight: 2}
  - {name: api.example.com, weight: 5}
  - {name: storage.eu.example.net, weight: 3}
lab:
  node_search: [corp.example]
  upstream: {cnames: 3, ttl: 2s}
  faults:
    link-delay: {kind: delay, at: link, by: 1ms}
    upstream-delay: {kind: delay, at: upstream, by: 10ms}
variants:
  - {name: ndots-5}
  - {name: ndots-2, pod: {ndots: 2}}
  - {name: final-dot, pod: {final_dot: true}}
  - {name: in-process-cache, pod: {cache: 30s}}
