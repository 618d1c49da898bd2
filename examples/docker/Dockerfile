# With Verbena's package beside this file:
#   docker build -t rdma . && docker run --rm rdma
FROM debian:12-slim
COPY verbena_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/verbena_*.deb ibverbs-utils \
    && rm -rf /tmp/verbena_*.deb /var/lib/apt/lists/*
USER nobody
ENTRYPOINT ["verbena", "run", "--"]
CMD ["ibv_devinfo"]
