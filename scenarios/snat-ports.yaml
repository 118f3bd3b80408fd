description: >-
  Source NAT gives each flow one of the node's ports. Two flows can pick the same port at once, and at a high rate the
  ports run out; a small range stands for a busy node. A node-local cache needs almost none.
pod:
  namespace: shop
  options: [timeout:2]
load:
  rate: 200
  duration: 8s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
variants:
  - name: collisions
    description: There are ports to spare, but an entry takes 10 ms to confirm.
    base: masquerade
    lab: &collisions {masquerade: {ports: 4096}, udp_timeout: 1s, faults: {race: {hold: 10ms}}}
    pod: &one-query-a-socket {profile: go}
  - {name: collisions-random-fully, base: masquerade-random-fully, lab: *collisions, pod: *one-query-a-socket}
  - {name: exhaustion, base: masquerade, lab: &exhaustion {masquerade: {ports: 1024}}}
  - {name: exhaustion-random-fully, base: masquerade-random-fully, lab: *exhaustion}
  - {name: nodelocal, lab: *exhaustion}
