# A RayJob that runs doomcut on two nodes of eight GPUs. It has never been applied to a cluster.
# Build YOUR_IMAGE from kuberay.Dockerfile: KubeRay needs ray[default], which doomcut does not install.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: doomcut}
spec:
  entrypoint: >-
    doomcut run textcraft-qwen2.5-7b ray.address=auto engine.device=cuda workers.count=16 --out /data/runs/a
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              volumeMounts: [{name: data, mountPath: /data}]
          volumes: [{name: data, persistentVolumeClaim: {claimName: YOUR_CLAIM}}]
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources: {limits: {nvidia.com/gpu: 8, cpu: 32, memory: 256Gi}}
