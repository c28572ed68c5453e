# A step of the Dockerfile. torch.compile builds code as it runs, so the trainer for a GPU gets a compiler.
set -eu
case "$EXTRAS" in *cuda*) ;; *) exit 0 ;; esac
# The official Python images have their headers. Debian's own Python keeps them in a package.
include=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
[ -f "$include/Python.h" ] && headers= || headers=libpython3-dev
apt-get update --quiet
DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends g++ $headers
rm -rf /var/lib/apt/lists/*
