id: argand_transmitter
label: Argand MIMO Transmitter
category: '[Argand]'
flags: [python, throttle]

parameters:
-   id: waveform
    label: Waveform
    dtype: string
    default: burst-2x2
    hide: ${ 'all' if address else 'none' }
-   id: streams
    label: Streams
    dtype: int
    default: 2
-   id: gap_samples
    label: Gap (samples)
    dtype: int
    default: -1
    hide: ${ 'all' if address else 'part' }
-   id: address
    label: Address
    dtype: string
    default: ''
    hide: ${ 'none' if address else 'part' }

inputs:
-   id: in
    domain: message
    optional: false

outputs:
-   label: tx
    domain: stream
    dtype: complex
    multiplicity: ${ streams }

asserts:
- ${ 1 <= streams <= 8 }

templates:
    imports: |-
        import sys
        sys.path.append("@FOLDER@")
        import argand_blocks
    make: argand_blocks.Transmitter(${waveform}, ${streams}, ${gap_samples}, ${address})

documentation: |-
    Sends each PDU of bytes as one frame of a waveform: a preset's name, or a TOML file. A PDU that is too long for a frame stops it with an error.

    Each burst starts with a packet_len tag; give that name to the radio's sink. It ends with Gap samples of silence, or the waveform's usual gap for -1.

    Leave Address empty to have Argand started and stopped with the flowgraph. Or give that of an `argand gnuradio serve transmitter`, such as tcp://127.0.0.1:5560, whose own options then apply.

file_format: 1
