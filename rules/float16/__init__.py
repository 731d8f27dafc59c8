"""Computing and storing a float32 model in float16, behind the same inputs and outputs."""
