description: A pod with ndots:5 and a realistic name mix, over a link that loses 0.3% of its packets.
pod:
  namespace: shop
load:
  rate: 300
  duration: 8s
names:
  - {name: cart, weight: 25}
  - {name: ledger.payments, class: service, weight: 15}
  - {name: db.shop.svc.cluster.local, weight: 10}
  - {name: api.example.com, weight: 30}
  - {name: storage.eu.example.net, weight: 15}
  - {name: retired, class: missing, weight: 4}
  - {name: "{unique}.cdn.example.org", weight: 1}
lab:
  faults:
    loss: 0.3%
variants: [direct, masquerade, masquerade-random-fully, nodelocal]
