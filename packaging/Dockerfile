# Build this in the unpacked archive. The NVIDIA Container Toolkit brings the driver, and nothing else of CUDA is needed.
FROM debian:trixie-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 strata && install --directory --owner strata /models
COPY strata /usr/local/bin/strata
USER strata
ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /models
EXPOSE 8080
# Beyond loopback the server wants STRATA_API_KEY.
ENTRYPOINT ["strata", "serve", "--host", "0.0.0.0"]
