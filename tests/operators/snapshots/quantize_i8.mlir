module {
  aie.device(npu1_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @quantize_i8_begin(memref<320xi8>) attributes {link_with = "quantize_i8_08867ab95606.o"}
    func.func private @quantize_i8_scan(memref<512xi8>, memref<320xi8>) attributes {link_with = "quantize_i8_08867ab95606.o"}
    func.func private @quantize_i8_summarize(memref<320xi8>, memref<64xi8>) attributes {link_with = "quantize_i8_08867ab95606.o"}
    func.func private @quantize_i8_convert(memref<512xi8>, memref<320xi8>, memref<256xi8>) attributes {link_with = "quantize_i8_08867ab95606.o"}
    aie.objectfifo @in0_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<512xi8>>
    aie.objectfifo @in1_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<512xi8>>
    aie.objectfifo @out0_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<256xi8>>
    aie.objectfifo @out1_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<64xi8>>
    %buffer_rtp_0_2 = aie.buffer(%tile_0_2) {address = 4096 : i32, sym_name = "rtp_0_2"} : memref<16xi32>
    %buffer_state_0_2 = aie.buffer(%tile_0_2) {sym_name = "state_0_2"} : memref<320xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        func.call @quantize_i8_begin(%buffer_state_0_2) : (memref<320xi8>) -> ()
        %1 = aie.objectfifo.acquire @in0_0(Consume, 1) : memref<512xi8>
        func.call @quantize_i8_scan(%1, %buffer_state_0_2) : (memref<512xi8>, memref<320xi8>) -> ()
        aie.objectfifo.release @in0_0(Consume, 1)
        %2 = memref.load %buffer_rtp_0_2[%c0] : memref<16xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          %5 = aie.objectfifo.acquire @in0_0(Consume, 1) : memref<512xi8>
          func.call @quantize_i8_scan(%5, %buffer_state_0_2) : (memref<512xi8>, memref<320xi8>) -> ()
          aie.objectfifo.release @in0_0(Consume, 1)
        }
        %6 = aie.objectfifo.acquire @out1_0(Produce, 1) : memref<64xi8>
        func.call @quantize_i8_summarize(%buffer_state_0_2, %6) : (memref<320xi8>, memref<64xi8>) -> ()
        aie.objectfifo.release @out1_0(Produce, 1)
        %7 = memref.load %buffer_rtp_0_2[%c1] : memref<16xi32>
        %8 = arith.index_cast %7 : i32 to index
        scf.for %9 = %c0 to %8 step %c1 {
          %10 = aie.objectfifo.acquire @in1_0(Consume, 1) : memref<512xi8>
          %11 = aie.objectfifo.acquire @out0_0(Produce, 1) : memref<256xi8>
          func.call @quantize_i8_convert(%10, %buffer_state_0_2, %11) : (memref<512xi8>, memref<320xi8>, memref<256xi8>) -> ()
          aie.objectfifo.release @in1_0(Consume, 1)
          aie.objectfifo.release @out0_0(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.runtime_sequence(%arg0: memref<32768xi8>, %arg1: memref<16384xi8>, %arg2: memref<4096xi8>) {
      %c0_i32 = arith.constant 0 : i32
      %c1_i32 = arith.constant 1 : i32
      aiex.npu.rtp_write(@rtp_0_2, 0, %c0_i32) : i32
      aiex.npu.rtp_write(@rtp_0_2, 1, %c1_i32) : i32
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 16384][0, 0, 0, 1]) {id = 2 : i64, metadata = @out0_0, issue_token = true} : memref<16384xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 4096][0, 0, 0, 1]) {id = 3 : i64, metadata = @out1_0, issue_token = true} : memref<4096xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 32768][0, 0, 0, 1]) {id = 0 : i64, metadata = @in0_0} : memref<32768xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 32768][0, 0, 0, 1]) {id = 1 : i64, metadata = @in1_0} : memref<32768xi8>
      aiex.npu.dma_wait {symbol = @out0_0}
      aiex.npu.dma_wait {symbol = @out1_0}
    }
  }
}
