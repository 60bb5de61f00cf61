"""Supervised fine-tuning with TRL's options, under any mix of TP and ZeRO. Copy it and edit it.

    accelerate launch --config_file=accelerate_configs/deepspeed_zero3_tp.yaml \
        --num_machines 2 --machine_rank 0 --num_processes 16 --main_process_ip ADDR \
        sft/sft.py --model_name_or_path=MODEL --dataset_name=DATA --output_dir=OUT --bf16
"""

from mnlaunch.training.sft import load_splits, make_trainer, parse_options, reporting

if __name__ == "__main__":
    with reporting():
        data_args, args, model_args = parse_options()
        train, evaluation = load_splits(data_args, args)  # datasets.Dataset objects: filter or map them here

        # Takes SFTTrainer's other arguments too: callbacks, formatting_func, peft_config, ...
        trainer = make_trainer(args, model_args, train_dataset=train, eval_dataset=evaluation)
        trainer.train(args.resume_from_checkpoint)
        trainer.save_model()  # on every rank: they put the weights together again
        trainer.end()
