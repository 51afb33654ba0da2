# Any Debian-based image with Python 3.11 or newer as `python`.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/tenserve
WORKDIR /source
COPY requirements/runtime.txt requirements/image.txt requirements/
RUN /opt/tenserve/bin/pip install --only-binary :all: --no-deps -r requirements/image.txt
COPY pyproject.toml README.md ./
COPY engine engine
COPY app app
RUN /opt/tenserve/bin/pip install --no-deps . \
    && /opt/tenserve/bin/pip check \
    && /opt/tenserve/bin/pip uninstall --yes pip setuptools
# Instruction sets to compile the kernels for; by default, the common ones of this architecture.
ARG INSTRUCTION_SETS=
RUN /opt/tenserve/bin/python -m tenserve_engine.kernels.precompile ${INSTRUCTION_SETS}

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin tenserve \
    && install -d /models \
    && install -d --owner tenserve --group tenserve /var/cache/tenserve
COPY --from=build /opt/tenserve /opt/tenserve
COPY deploy/healthcheck.py /opt/tenserve/
ENV PATH=/opt/tenserve/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/var/cache/tenserve/huggingface \
    TENSERVE_HOST=0.0.0.0 \
    TENSERVE_DEFAULT_MODELS=/models \
    TENSERVE_CACHE_DIR=/var/cache/tenserve
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# gRPC's port is opened by TENSERVE_GRPC_PORT=8001.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-IS", "/opt/tenserve/healthcheck.py"]
# The cache is not a VOLUME: some builders would drop what an image built on this one puts there.
ENTRYPOINT ["tenserve"]
CMD ["serve"]
