# A run as a KubeRay job: kubectl apply -f examples/cluster/kuberay.yaml
# It needs an image with rlcore[cluster], and a ReadWriteMany volume claim named `shared` that has the data.
# Kubernetes replaces a lost worker pod, and the run goes on from its last checkpoint. If the head is lost,
# the job is tried again, and the same command resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlcore-grpo
spec:
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  entrypoint: >-
    python -m trainer.main --config-name grpo
    actor_rollout_ref.model.path=/shared/models/Qwen2.5-1.5B-Instruct
    data.train_files=/shared/data/gsm8k/train.parquet
    data.val_files=/shared/data/gsm8k/test.parquet
    trainer.default_local_dir=/shared/runs/grpo
    trainer.device=cuda trainer.nnodes=2 trainer.n_gpus_per_node=8
    trainer.ray_wait_register_center_timeout=900
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head  # the driver and the reward processes run here
              image: YOUR_IMAGE
              resources:
                limits: {cpu: 16, memory: 32Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: shared}}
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
                resources:
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
            volumes:
              - {name: shared, persistentVolumeClaim: {claimName: shared}}
