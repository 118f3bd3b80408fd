description: >-
  The network's DNS server moves during the run. Cluster DNS keeps the copy of resolv.conf that its pods started with,
  and external names fail once their TTL runs out. A forwarder on the host follows the change.
pod:
  namespace: shop
  options: [timeout:2]
load:
  rate: 100
  duration: 12s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
lab:
  upstream: {ttl: 2s}
  faults:
    upstream-moves: {start: 4s}
variants:
  - name: copied-file
  - name: host-forwarder
    description: Kubelet's file names the node, where a forwarder watches the real one.
    lab: {kubelet_resolv_conf: forwarder}
