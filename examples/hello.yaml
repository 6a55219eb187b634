# Two web servers behind a Service. Keelson assembles the image from its own binary, so no registry is needed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  replicas: 2
  selector:
    matchLabels:
      app: hello
  template:
    metadata:
      labels:
        app: hello
    spec:
      containers:
        - name: web
          image: localhost/keelson:builtin
          args: [tool, serve, --port, "8080", --text, "Hello from Keelson"]
          ports:
            - name: http
              containerPort: 8080
          readinessProbe:
            httpGet:
              port: http
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
            limits:
              memory: 128Mi
---
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  type: NodePort
  selector:
    app: hello
  ports:
    - port: 80
      targetPort: http
      nodePort: 30080
