# Two pods with eight GPUs each. A pod's index is its node rank, and MASTER_ADDR names the first pod.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  network:
    enableDNSHostnames: true
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: train
                  image: your-image-with-rankrun
                  command: [rankrun, --nnodes, "2", --nproc-per-node, gpu, train.py]
                  env:
                    - name: MASTER_ADDR
                      value: train-node-0-0.train
                    # Names the job's checkpoints. Without it, pods that are made again get a new id.
                    - name: RANKRUN_JOB_ID
                      value: train
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - name: shm
                      mountPath: /dev/shm
              volumes:
                - name: shm
                  emptyDir:
                    medium: Memory
