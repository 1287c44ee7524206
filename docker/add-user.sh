#!/bin/sh
set -eu
useradd --create-home --uid 1000 raykto
# With this file, Ray's head does not ask cloud metadata addresses who its provider is.
echo 'provider: {type: local}' >/home/raykto/ray_bootstrap_config.yaml
mkdir /shared
chown -R raykto /shared /home/raykto
