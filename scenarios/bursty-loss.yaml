description: >-
  One UDP packet in 1,000 is lost on the client node's link, eight in a row. That stalls under 1% of lookups, which
  p99 cannot show, so read the stalled share and p99.9.
pod:
  namespace: shop
load:
  rate: 250
  duration: 15s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
lab:
  faults:
    loss: {share: 0.1%, burst: 8, protocol: udp}
variants:
  - direct
  - name: timeout-1
    description: As many stalls, but shorter.
    pod: {options: [timeout:1]}
  - name: use-vc
    pod: {options: [use-vc]}
  - nodelocal
