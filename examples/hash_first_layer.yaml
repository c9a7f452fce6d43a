# A hash routes in the first layer, and learned routers in the others.
# Give it after another config: --config quickstart --config examples/hash_first_layer.yaml
model:
  arch:
    moe:
      by_layer:
        0: {router.class_path: HashRouter}
