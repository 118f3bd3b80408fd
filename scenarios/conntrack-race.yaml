description: >-
  A and AAAA leave one socket together and race to make its conntrack entry. The race is really provoked, and a current
  kernel loses nothing by it; the other variants imitate an old kernel, which dropped the loser.
pod:
  namespace: shop
load:
  rate: 200
  duration: 8s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
lab:
  faults:
    race: {hold: 1ms, lose: 2%}
variants:
  - name: this-kernel
    lab: {faults: {race: {lose: 0%}}}
  - name: old-kernel
  - name: reopen
    pod: {options: [single-request-reopen]}
  - name: reopen-musl
    description: musl ignores the option.
    pod: {options: [single-request-reopen], profile: musl}
  - name: use-vc
    pod: {options: [use-vc]}
  - name: delay-aaaa
    lab: {delay_aaaa: 5ms}
  - nodelocal
