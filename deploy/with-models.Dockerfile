# An image that holds its models, already prepared. The build context is the folder of models:
#   docker build -f deploy/with-models.Dockerfile -t my-models path/to/models
ARG IMAGE=tenserve
FROM ${IMAGE}
COPY --chown=10001:10001 . /models
# Files in an image never change, so the server needs no copy of them.
ENV TENSERVE_SNAPSHOT=false
RUN ["tenserve", "prepare"]
