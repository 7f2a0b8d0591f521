# Built from ops/kubernetes/Dockerfile.
image: ""
imagePullSecrets: []
# A Secret with the keys `provider` and `gateway`, each a token of that role.
tokenSecret: astraray-tokens

provider:
  # With false, only its service account is made, for a provider that runs elsewhere.
  enabled: true
  pool: default
  # This Kubernetes cluster's name, which starts its nodes' names. Give each cluster its own.
  cluster: kubernetes
  # As in the provider's file: `network` and `labels` of this cluster, and the kinds of pod.
  network: ""
  labels: {}
  pods: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}

gateway:
  replicas: 0
  serviceType: ClusterIP
  # A kubernetes.io/tls Secret with your own certificate. Without it, the fleet's CA signs one.
  tlsSecret: ""
  flags: []
  resources:
    requests: {cpu: "1", memory: 512Mi}

server:
  replicas: 0
  # How others reach each one. The default works inside this Kubernetes cluster only.
  advertise: ""
  # More than one server needs both of these: etcd's endpoints, and a Secret made from the fleet's keys folder.
  etcd: []
  keysSecret: ""
  storage: 100Gi
  storageClass: null
  # Keep servers off machines that may be taken away.
  nodeSelector: {}
  flags: []
  resources:
    requests: {cpu: "1", memory: 2Gi}
