"""Serves models over the KServe v2 protocol, as Triton Inference Server does.

    http/, `grpc_service` decode requests and encode responses; `endpoints` gives them ports
      `server`            finds the model, and loads and unloads them from the `repository`
        `served_model`    holds a request to the config, and counts it
          `backend`       `compiled_backend` for ONNX, `python/`, or `ensemble`

All of it runs on one event loop. Only the models themselves run elsewhere.
"""
