# The default configuration of `trainer.sft`, under verl's name for it. Its keys and their defaults are in
# rlcore/settings/dialects.py, so a YAML file for SFT needs no `defaults` list.
sft:
  enable: true

hydra:
  help:
    template: |
      Supervised fine-tuning of a language model.

        python -m trainer.sft model.path=MODEL data.train_files=FILE key=value ...

      Add trainer.dry_run=true to see a plan. docs/sft.md has the keys and the data formats.
