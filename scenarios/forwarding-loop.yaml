description: >-
  The file that kubelet reads names 127.0.0.53, or cluster DNS itself, so cluster DNS forwards external names to
  itself. The fix is to give kubelet the file that names the real resolver.
pod:
  namespace: shop
  options: [timeout:2]
load:
  rate: 50
  duration: 5s
names:
  - {name: cart, weight: 1}
  - {name: api.example.com, weight: 1}
lab:
  cluster_dns:
    forward_max: 20 # ends each trip round the loop with REFUSED
variants:
  - name: stub-crashes
    description: With its loop plugin, CoreDNS exits at start-up. Kubernetes shows CrashLoopBackOff.
    lab: {kubelet_resolv_conf: stub}
  - name: stub-loops
    description: Without it, every external query goes round.
    lab: {kubelet_resolv_conf: stub, cluster_dns: {loop_check: false}}
  - name: service-loops
    description: Kubelet's file names the cluster DNS Service.
    lab: {kubelet_resolv_conf: service, cluster_dns: {loop_check: false}}
  - name: real-file
    description: kubelet --resolv-conf=/run/systemd/resolve/resolv.conf
    lab: {kubelet_resolv_conf: upstream}
