#!/bin/sh
# The calls of grpcurl.sh in plain JSON, once `actserve serve --http-address 127.0.0.1:50080` runs.
set -e
SERVER=${1:-localhost:50080}

curl -sS --fail-with-body -d '{"observation": 36}' "http://$SERVER/v1/policies/cliffwalking-sarsa/predict"

curl -sS --fail-with-body -d '{"observation": [0, 0, 0.1, 0], "seed": 7}' "http://$SERVER/v1/policies/cartpole-a2c/sample"
