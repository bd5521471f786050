# From the repository's root: docker build -f serve/deploy/Dockerfile -t judgesmith:0.1.0 .
# vLLM's own image has an older Python. This one also has the C compiler that Triton needs.
FROM python:3.14

RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source[serve]" vllm==0.36.0

# An unprivileged user. Weights are mounted, so the hub is never asked.
RUN useradd --uid 2000 --gid 0 --create-home vllm
USER 2000:0
ENV HOME=/home/vllm HF_HUB_OFFLINE=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=20m \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]

# It refuses to start without JUDGESMITH_API_KEY.
ENTRYPOINT ["judgesmith", "serve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["/models/judge", "--base", "/models/base"]
