# Images built from the Dockerfile's `cpu` and `gpu` targets. Required.
image:
  cpu: ""
  gpu: ""
  pullSecrets: []

# Secrets that you create. Required.
secrets:
  # Every key becomes a variable of every pod: DATABASE_URL, LUTHIER_STORAGE_URL and the storage's credentials.
  connections: ""
  # Holds LUTHIER_API_KEY, the first admin key. Only servers read it.
  adminKey: ""

# For a cloud identity in place of storage keys.
serviceAccountName: ""

server:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

ingress:
  # Empty for no Ingress.
  host: ""
  className: ""
  # The controller must allow large uploads. For ingress-nginx: nginx.ingress.kubernetes.io/proxy-body-size: "0".
  annotations: {}
  # The Secret with the host's certificate. Required with a host, since requests carry keys.
  tlsSecret: ""

# Always on, and trains nothing: checks jobs, exports models and answers chats while no GPU is up.
cpuWorker:
  replicas: 1
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}
  # A PersistentVolumeClaim for downloaded models. Without one they go to the node's disk, as scratch files always do.
  dataClaim: ""

# One GPU and one job for each pod.
gpuWorker:
  # Used only without autoscaling.
  replicas: 1
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  # One that all pods can write saves each new pod the download of its model.
  dataClaim: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Needs KEDA. It keeps one pod for each job that is queued or running.
  autoscaling:
    enabled: true
    minReplicas: 0
    maxReplicas: 4
    idleSeconds: 300
