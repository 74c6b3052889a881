# On top of compose.yaml: the CUDA image, with the prefiller on GPU 0 and the decoder on GPU 1.
x-cuda: &cuda
  image: kvbaton:cuda
  build:
    args: !reset {}

services:
  router: *cuda
  prefiller:
    <<: *cuda
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}
  decoder:
    <<: *cuda
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}
