"""Serves models over the KServe v2 protocol, as Triton Inference Server does.

    http/, `grpc_service` decode requests and encode responses; `endpoints` gives them ports
      `server`            finds the model, and loads and unloads them from the `repository`,
                          as clients ask, by `polling`, or `on_demand`
        `served_model`    holds a request to the config, and counts it
          `sequence_batcher` keeps each sequence's order and state, if the model has them
            `backend`     `compiled_backend` for ONNX, `python/`, or `ensemble`

All of it runs on one event loop. Only the models themselves run elsewhere.
"""
