# One federation on the pods of an indexed Job, for Kubernetes 1.31 and later.
# Build an image that has fedcore, put its name below, and: kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: fedcore
spec:
  clusterIP: None  # Headless: it only gives the pods their names, such as fedcore-0.fedcore.
  publishNotReadyAddresses: true
  selector:
    app: fedcore
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fedcore
spec:  # torch.distributed has no authentication, so only the ranks may reach each other.
  podSelector:
    matchLabels:
      app: fedcore
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: fedcore
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fedcore-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fedcore
spec:
  completionMode: Indexed
  completions: 2  # Keep this, parallelism and FEDCORE_RANKS equal.
  parallelism: 2
  backoffLimit: 12  # One lost rank fails every pod once.
  podFailurePolicy:
    rules:
      - action: FailJob  # Bad input, which another try will not mend.
        onExitCodes: {operator: In, values: [2]}
      - action: Ignore  # A clean stop: the new pods resume the run.
        onExitCodes: {operator: In, values: [130]}
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels:
        app: fedcore
    spec:
      subdomain: fedcore
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: fedcore
          image: your-fedcore-image
          command: [fedcore, run, --run-dir, /runs/fedcore]
          env:
            - {name: FEDCORE_RANKS, value: "2"}
            - {name: FEDCORE_SERVICE, value: fedcore}
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: fedcore-runs
