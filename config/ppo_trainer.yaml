# The default configuration, under verl's name for it. `schema` is every setting with its default,
# from rlcore/settings/schema/. A recipe starts from this file.
defaults:
  - schema
  - _self_

hydra:
  help:
    template: |
      Reinforcement learning on a language model.

        python -m trainer.main [--config-name RECIPE] key=value ...

      Try --config-name quickstart, or add trainer.dry_run=true to see a plan.
      docs/settings.md says what each setting means, and --hydra-help lists Hydra's flags.

      $CONFIG
