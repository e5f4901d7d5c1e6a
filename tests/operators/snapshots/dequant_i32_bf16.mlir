module {
  aie.device(npu1_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @dequant_i32_bf16(memref<16384xi8>, memref<256xi8>, memref<8192xi8>) attributes {link_with = "dequant_i32_bf16_12bdfce029a1.o"}
    aie.objectfifo @in0_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<16384xi8>>
    aie.objectfifo @in1_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<256xi8>>
    aie.objectfifo @out0_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<8192xi8>>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @in0_0(Consume, 1) : memref<16384xi8>
        %2 = aie.objectfifo.acquire @in1_0(Consume, 1) : memref<256xi8>
        %3 = aie.objectfifo.acquire @out0_0(Produce, 1) : memref<8192xi8>
        func.call @dequant_i32_bf16(%1, %2, %3) : (memref<16384xi8>, memref<256xi8>, memref<8192xi8>) -> ()
        aie.objectfifo.release @in0_0(Consume, 1)
        aie.objectfifo.release @in1_0(Consume, 1)
        aie.objectfifo.release @out0_0(Produce, 1)
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.runtime_sequence(%arg0: memref<66560xi8>, %arg1: memref<32768xi8>) {
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 32768][0, 0, 0, 1]) {id = 0 : i64, metadata = @out0_0, issue_token = true} : memref<32768xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 65536][1, 1, 1, 1024][0, 0, 0, 1]) {id = 4 : i64, metadata = @in1_0} : memref<66560xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 65536][0, 0, 0, 1]) {id = 8 : i64, metadata = @in0_0} : memref<66560xi8>
      aiex.npu.dma_wait {symbol = @out0_0}
    }
  }
}
