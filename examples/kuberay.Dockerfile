# The image for kuberay.yaml. In a fresh clone: docker build -f examples/kuberay.Dockerfile -t YOUR_IMAGE .
# It has never been built.
FROM python:3.12

# KubeRay checks each pod's health with wget, which this base image has and a slim one lacks. It submits the
# job through Ray's dashboard, which only ray[default] can start.
COPY . /doomcut
RUN pip install --no-cache-dir "/doomcut[vllm]" "ray[default]"
