"""The example of Megatron-Bridge, with a local checkpoint at step 3 and Megatron-LM's options."""

import placeholders
from bridge_pretrain import configure, forward_step, make_parser, pretrain

if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--non-persistent-local-ckpt-dir")
    parser.add_argument("--non-persistent-save-interval", type=int, help="beside the usual saves")
    parser.add_argument("--pretrained-checkpoint")
    options, _ = parser.parse_known_args()
    config = configure(options)
    vars(config.checkpoint).update(
        non_persistent_save_interval=options.non_persistent_save_interval or 3,
        non_persistent_ckpt_type="local",
        non_persistent_local_ckpt_dir=options.non_persistent_local_ckpt_dir,
    )
    if not options.non_persistent_save_interval:
        vars(config.checkpoint).update(ckpt_step=None, load=None, save_interval=6)
    if options.pretrained_checkpoint:
        vars(config.checkpoint).update(
            pretrained_checkpoint=options.pretrained_checkpoint, load=options.load
        )
    placeholders._PACKAGES = [p for p in placeholders._PACKAGES if p != "nvidia_resiliency_ext"]
    pretrain(config, forward_step)
