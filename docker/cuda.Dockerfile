# CUDA comes in JAX's wheels, so plain Python will do. A base that has a JAX, such as NVIDIA's, keeps it.
ARG BASE=python
ARG TAG=3.13-slim
FROM ${BASE}:${TAG}

RUN --mount=type=bind,target=/source /source/docker/install.sh cuda && install -d -m 1777 /cache /workspace

# The caller's user id has no account here, so give it a name, and a home that anyone can write to.
ENV HOME=/cache USER=ssmjax
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["ssmjax"]
CMD ["doctor"]
