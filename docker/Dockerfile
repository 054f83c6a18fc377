# From the root of the checkout:
#   docker build -f docker/Dockerfile --target postgres -t pg-deputy-postgres .
#   docker build -f docker/Dockerfile --target proxy -t pg-deputy .
ARG POSTGRES=15

FROM rust:1.95-slim-bookworm AS rust

FROM postgres:${POSTGRES}-bookworm AS source
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates make \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .

FROM source AS demo
RUN make build
ENTRYPOINT ["scripts/demo"]
CMD []

FROM source AS packages
RUN make package

FROM postgres:${POSTGRES}-bookworm AS postgres
# In the sample, so that the scripts in /docker-entrypoint-initdb.d can create the extension.
RUN --mount=from=packages,source=/src/target/package,target=/packages \
    apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates /packages/postgresql-*-deputy_*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && echo "shared_preload_libraries = 'pg_deputy'" >>/usr/share/postgresql/postgresql.conf.sample

FROM debian:bookworm-slim AS proxy
COPY --from=packages /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=packages /src/target/release/pg-deputy /src/target/release/pg-deputy-mcp /usr/local/bin/
USER 65532:65532
EXPOSE 6543
ENTRYPOINT ["pg-deputy"]
CMD ["serve", "--config", "/etc/pg-deputy/pg-deputy.toml"]
