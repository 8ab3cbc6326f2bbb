FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

COPY pyproject.toml constraints.txt ./
COPY scripts/requirements.py scripts/
RUN python scripts/requirements.py gateway > requirements.txt \
    && python scripts/requirements.py tracing >> requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

# This stage has no compiler, so the kernels are left out.
COPY . .
RUN pip install --no-deps .

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home tailrace
COPY --from=build /opt/tailrace /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH
USER 10001
EXPOSE 8000
CMD ["tailrace", "gateway", "--host", "0.0.0.0"]
