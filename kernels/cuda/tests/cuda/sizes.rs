//! What the plan is told without a card is what a back end then takes.

use luthier_cuda::CudaSizes;
use luthier_kernels::{
    AttentionShape, Backend, Blocks, DType, HostMatrix, LinearShape, LinearWeights, Lora, LoraPart, Precision,
    Reservation, Sizes, Storage,
};

const ATTENTION: AttentionShape =
    AttentionShape { query_heads: 4, kv_heads: 2, head_size: 64, scale: 1.0, window: None };

fn shape(storage: Storage, inputs: usize, outputs: usize) -> LinearShape {
    let parts = vec![LoraPart { outputs: 0..outputs, a_offset: 0, b_offset: 16 * inputs }];
    LinearShape {
        inputs,
        outputs,
        storage,
        lora: Some(Lora { rank: 16, scale: 2.0, dropout: 0.1, parts }),
        is_head: false,
    }
}

#[test]
fn sizes_are_exact() {
    let head = LinearShape { lora: None, is_head: true, ..shape(Storage::Dense(DType::F32), 72, 131) };
    let layers = [Storage::Dense(DType::F32), Storage::Nf4, Storage::Int8].map(|storage| shape(storage, 328, 168));
    let (shapes, zeros) = ([&layers[..], &[head]].concat(), vec![0.0; 328 * 168]);
    for precision in [Precision::F32, Precision::Bf16] {
        let (sizes, mut backend) = (CudaSizes::typical(precision), luthier_emulator::backend(80, precision));
        let mut free = backend.capacity().unwrap().free_bytes;
        for shape in &shapes {
            let block = HostMatrix::from_f32(shape.outputs, shape.inputs, &zeros[..shape.outputs * shape.inputs]);
            backend.load_linear(shape, LinearWeights { blocks: Blocks::Float(&[block]), bias: None }).unwrap();
            free -= sizes.linear_bytes(shape);
            assert_eq!(backend.capacity().unwrap().free_bytes, free, "{shape:?}");
        }
        let reservation = Reservation { tokens: 300, attention: ATTENTION };
        backend.reserve(reservation).unwrap();
        assert_eq!(backend.capacity().unwrap().free_bytes, free - sizes.scratch_bytes(reservation, &shapes));
    }
}

#[test]
fn scratch_memory_grows_only_by_the_tree_on_long_passes() {
    let (sizes, layers) = (CudaSizes::typical(Precision::F16), [shape(Storage::Nf4, 14336, 4096)]);
    let [short, long] =
        [4096, 48_000].map(|tokens| sizes.scratch_bytes(Reservation { tokens, attention: ATTENTION }, &layers));
    assert!(long - short < 20 * 48_000, "{short} and {long} bytes");
}
