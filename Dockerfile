# Builds a model in one stage, and serves it in another that has no compiler and no PyTorch.
# NOT RUN: no image has been built from this file. Its commands have been run outside a container.
#
#     docker build --build-arg MODEL=model.pt2 --build-arg EXTRAS='[torch]' --tag model .
#     docker run --rm --publish 127.0.0.1:8000:8000 model

# One base for both, since a bundle needs a C library that is no older than its builder's.
FROM python:3.12-slim AS base

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY . .
ARG EXTRAS=""
# This compiles kernelyard's own C libraries too, so it comes after gcc.
RUN pip wheel --no-deps --wheel-dir /out . && pip install "$(echo /out/*.whl)$EXTRAS"
ARG MODEL=examples/classifier.json
# By default, every instruction set of this processor family. The serving machine picks its best.
ARG TARGET=""
RUN if [ "$(uname -m)" = x86_64 ]; then all=cpu:avx512,cpu:avx2,cpu:baseline; else all=cpu; fi \
    && kernelyard build "$MODEL" --target "${TARGET:-$all}" --executor local --output /out/model.kyb

FROM base AS serve
# Loading a bundle takes only a few of kernelyard's dependencies.
RUN --mount=from=build,source=/out,target=/out \
    pip install --no-cache-dir --no-deps /out/*.whl && pip install --no-cache-dir ml-dtypes numpy xxhash
COPY --from=build --chmod=444 /out/model.kyb /source/examples/serve.py /srv/
USER nobody
ENV KERNELYARD_CACHE_DIR=/tmp/kernelyard
EXPOSE 8000
CMD ["python", "/srv/serve.py", "/srv/model.kyb", "--host", "0.0.0.0"]
