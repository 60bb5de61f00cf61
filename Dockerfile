# mnlaunch on top of a PyTorch image, whose torch stays as it is. This file has not been built: see docs/kubernetes.md.
#   docker build -t registry.example.com/me/mnlaunch:1 .
# BASE needs Python 3.11 to 3.13, and a C compiler for Triton. NGC's images and the -devel ones have it.
ARG BASE=pytorch/pytorch:2.11.0-cuda12.8-cudnn9-devel
FROM ${BASE}

# NCCL reaches InfiniBand and RoCE through libibverbs, and falls back to TCP without it.
RUN ldconfig -p | grep -q libibverbs || { apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers && rm -rf /var/lib/apt/lists/*; }

COPY pyproject.toml constraints.txt README.md LICENSE /opt/mnlaunch/
COPY mnlaunch /opt/mnlaunch/mnlaunch

# The tested releases, but for torch, which is pinned to the image's: pip fails rather than replace it.
# PyYAML is left as the image has it, since pip cannot remove one that Debian installed. bitsandbytes is for QLoRA.
RUN cd /opt/mnlaunch \
    && grep -vE '^(torch|pyyaml)==' constraints.txt > image-constraints.txt \
    && python -c 'from importlib.metadata import version; print("torch==" + version("torch"))' >> image-constraints.txt \
    && PIP_CONSTRAINT= PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --no-cache-dir -c image-constraints.txt . bitsandbytes \
    && mnlaunch --version
