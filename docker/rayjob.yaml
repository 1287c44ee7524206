# Four nodes of eight GPUs. Push the CUDA image to your registry, set the bucket and the MLflow server, and make a
# secret `raykto` with RAY_AUTH_TOKEN, HF_TOKEN, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raykto
spec:
  entrypoint: >-
    raykto kto --config /opt/raykto/jobs/configs/70b-four-nodes.yaml
    --output s3://my-bucket/runs/llama-70b-kto --cache s3://my-bucket/raykto-cache
    --mlflow.tracking_uri http://mlflow.mlflow.svc:5000
  backoffLimit: 5 # if the head is lost, the same command on a new cluster resumes the run
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
      containers:
        - name: submitter
          image: &image registry.example.com/raykto:cuda
          env: &env
            - name: RAY_AUTH_MODE
              value: token
          envFrom: &secrets
            - secretRef:
                name: raykto
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext: *user
          containers:
            - name: head
              image: *image
              env: *env
              envFrom: *secrets
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *secrets
                resources:
                  limits: {cpu: "80", memory: 900Gi, nvidia.com/gpu: "8"}
