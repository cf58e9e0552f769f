# From the repository's root: docker build -f deploy/Dockerfile -t scd-stream:0.1.0 .
FROM python:3.14-slim-bookworm AS build
# Add mysql, mssql, duckdb, or files for Parquet.
ARG EXTRAS=postgres,avro
COPY pyproject.toml README.md /src/
COPY scd_stream /src/scd_stream
RUN python3 -m venv /opt/scd-stream \
 && /opt/scd-stream/bin/pip install --no-cache-dir "/src[$EXTRAS]" \
 && /opt/scd-stream/bin/pip uninstall --yes pip

FROM python:3.14-slim-bookworm
COPY --from=build /opt/scd-stream /opt/scd-stream
RUN useradd --uid 10001 --user-group --home-dir /var/lib/scd-stream --no-create-home scd-stream \
 && install -d -o 10001 -g 10001 /var/lib/scd-stream
ENV PATH=/opt/scd-stream/bin:/usr/local/bin:/usr/bin:/bin
ENV SCD_STREAM_STATE__DIR=/var/lib/scd-stream/state
ENV SCD_STREAM_OUTPUTS__DIR=/var/lib/scd-stream/out
USER 10001:10001
WORKDIR /var/lib/scd-stream
ENTRYPOINT ["scd-stream"]
CMD ["--help"]
