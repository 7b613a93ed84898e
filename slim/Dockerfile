# Serves the export that is mounted at /model. From the repository's root:
#   docker build -f slim/Dockerfile -t snugfit-slim .
FROM python:3.11-slim

COPY LICENSE constraints.txt /snugfit/
COPY slim /snugfit/slim
COPY src /snugfit/src
RUN pip install --no-cache-dir -c /snugfit/constraints.txt /snugfit/slim

USER 65534
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
# It starts only with SNUGFIT_API_KEY, --api-key-file or --no-auth.
ENTRYPOINT ["snugfit", "serve", "/model", "--host", "0.0.0.0"]
