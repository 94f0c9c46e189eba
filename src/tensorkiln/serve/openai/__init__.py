"""Serves text models over OpenAI's routes. It is imported only once one is needed.

`routes`                      the paths, and errors in OpenAI's shape
  `completions`, `embeddings` decode requests and encode replies
    `backend`                 a model of `tensorkiln.text`, as one of the server's
"""
