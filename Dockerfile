# Three images: --target trainer, server or client. Only the trainer has torch.

# Any Debian-like image with Python 3.11 or later, its venv module and pip.
ARG BASE=python:3.11-slim

# What a user's environment needs. The build context named `code` replaces this stage with their folder.
FROM scratch AS code
COPY examples/own_environment/requirements.txt /

FROM ${BASE} AS wheel
COPY . /source
RUN python3 -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir /dist /source

FROM ${BASE} AS runtime
# The environment has no pip of its own: the base image's installs into it.
RUN python3 -m venv --without-pip /opt/actserve && install --directory --owner 10001 --group 10001 /models /decisions /code
COPY constraints.txt /opt/constraints.txt
COPY --from=wheel /dist /opt/dist
ENV INSTALL="pip --python /opt/actserve/bin/python install --quiet --no-cache-dir --constraint /opt/constraints.txt"
# USER and HOME let it run under any user id, which a models folder on the host may need.
ENV PATH=/opt/actserve/bin:$PATH USER=actserve HOME=/tmp PYTHONUNBUFFERED=1
WORKDIR /code
ENTRYPOINT ["actserve"]

FROM runtime AS trainer
ARG EXTRAS=trainer
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY deploy/install-compiler.sh deploy/install-cpu-torch.sh /opt/
RUN sh /opt/install-compiler.sh
RUN sh /opt/install-cpu-torch.sh && $INSTALL "$(echo /opt/dist/*.whl)[$EXTRAS]"
COPY --from=code requirements*.txt /opt/code/
RUN if [ -f /opt/code/requirements.txt ]; then $INSTALL --requirement /opt/code/requirements.txt; fi
ENV ACTSERVE_MODELS=/models
USER 10001:10001
CMD ["train", "--help"]

FROM runtime AS client
RUN $INSTALL "$(echo /opt/dist/*.whl)[client]"
COPY --from=code requirements*.txt /opt/code/
RUN if [ -f /opt/code/requirements.txt ]; then $INSTALL --requirement /opt/code/requirements.txt; fi
USER 10001:10001
CMD ["eval"]

FROM runtime AS server
RUN $INSTALL "$(echo /opt/dist/*.whl)[server]"
ENV ACTSERVE_MODELS=/models
USER 10001:10001
EXPOSE 50051
CMD ["serve", "--address", "0.0.0.0:50051"]
