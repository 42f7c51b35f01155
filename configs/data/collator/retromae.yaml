_target_: ldata.RetroMAECollator
encoder_mlm_probability: 0.3
decoder_mlm_probability: 0.5
encoder_masking: whole_word  # token, whole_word or ngram
compact: null  # the decoder's mask in a form that expands on the device; null: above 512 tokens
