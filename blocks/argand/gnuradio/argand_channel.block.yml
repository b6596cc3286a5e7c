id: argand_channel
label: Argand MIMO Channel
category: '[Argand]'
flags: [python]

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
-   id: antennas
    label: Antennas
    dtype: int
    default: 2
-   id: snr_db
    label: SNR (dB)
    dtype: real
    default: 25
-   id: model
    label: Model
    dtype: enum
    default: tdl-a
    options: [awgn, rayleigh, rician, tdl-a, tdl-b, tdl-c, tdl-d, tdl-e, random]
    hide: ${ 'all' if address else 'none' }
-   id: delay_spread_ns
    label: Delay Spread (ns)
    dtype: real
    default: 100
    hide: ${ 'all' if address else 'none' }
-   id: doppler_hz
    label: Doppler (Hz)
    dtype: real
    default: 10
    hide: ${ 'all' if address else 'none' }
-   id: cfo_hz
    label: Carrier Offset (Hz)
    dtype: real
    default: 0
    hide: ${ 'all' if address else 'none' }
-   id: correlation
    label: Correlation
    dtype: real
    default: 0
    hide: ${ 'all' if address else 'part' }
-   id: seed
    label: Seed
    dtype: int
    default: 0
    hide: part
-   id: address
    label: Address
    dtype: string
    default: ''
    hide: ${ 'none' if address else 'part' }

inputs:
-   label: tx
    domain: stream
    dtype: complex
    multiplicity: ${ streams }

outputs:
-   label: rx
    domain: stream
    dtype: complex
    multiplicity: ${ antennas }

asserts:
- ${ 1 <= streams <= 8 }
- ${ 1 <= antennas <= 16 }

templates:
    imports: |-
        import sys
        sys.path.append("@FOLDER@")
        import argand_blocks
    make: |-
        argand_blocks.Channel(
            ${waveform}, ${streams}, ${antennas}, ${snr_db}, ${seed}, ${address},
            model='${model}', delay_spread_ns=${delay_spread_ns}, doppler_hz=${doppler_hz},
            cfo_hz=${cfo_hz}, correlation=${correlation})
    callbacks:
    - set_snr_db(${snr_db})

documentation: |-
    A fading MIMO channel with noise. The waveform gives the sample rate and the signal's level.

    The SNR is per stream and antenna on a data element, and may change during a run.

    Leave Address empty to have Argand started and stopped with the flowgraph. Or give that of an `argand gnuradio serve channel`, such as tcp://127.0.0.1:5560, whose own options then apply.

file_format: 1
