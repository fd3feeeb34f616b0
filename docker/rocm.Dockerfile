# AMD's image brings ROCm and a JAX built for it.
ARG BASE=rocm/jax
ARG TAG=rocm10.0-jax0.10.2-py3.12
FROM ${BASE}:${TAG}

RUN --mount=type=bind,target=/source /source/docker/install.sh rocm && install -d -m 1777 /cache /workspace

# The caller's user id has no account here, so give it a name, and a home that anyone can write to.
ENV HOME=/cache USER=ssmjax
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["ssmjax"]
CMD ["doctor"]
