module {
  aie.device(npu2_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @matmul_begin(memref<4096xi8>, memref<16384xi8>, memref<2368xi8>) attributes {link_with = "matmul_ends_31f43b7d67ef.o"}
    func.func private @int8_expand(memref<4096xi8>, memref<4096xi8>) attributes {link_with = "gemm_i8_d8aa5affcf01.o"}
    func.func private @int8_gemm(memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) attributes {link_with = "gemm_i8_d8aa5affcf01.o"}
    func.func private @matmul_trailer(memref<4096xi8>, memref<2368xi8>) attributes {link_with = "matmul_ends_31f43b7d67ef.o"}
    func.func private @matmul_finish(memref<16384xi8>, memref<2368xi8>, memref<2048xi8>, i32) attributes {link_with = "matmul_ends_31f43b7d67ef.o"}
    aie.objectfifo @x(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<4096xi8>>
    aie.objectfifo @w_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<4096xi8>>
    aie.objectfifo @y_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<2048xi8>>
    %buffer_rtp_0_2 = aie.buffer(%tile_0_2) {address = 4096 : i32, sym_name = "rtp_0_2"} : memref<16xi32>
    %buffer_sums_0_2 = aie.buffer(%tile_0_2) {sym_name = "sums_0_2"} : memref<16384xi8>
    %buffer_side_0_2 = aie.buffer(%tile_0_2) {sym_name = "side_0_2"} : memref<2368xi8>
    %buffer_tile_0_2 = aie.buffer(%tile_0_2) {sym_name = "tile_0_2"} : memref<4096xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c0_i32 = arith.constant 0 : i32
      %c1_i32 = arith.constant 1 : i32
      %c2_i32 = arith.constant 2 : i32
      %c3_i32 = arith.constant 3 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
        func.call @matmul_begin(%1, %buffer_sums_0_2, %buffer_side_0_2) : (memref<4096xi8>, memref<16384xi8>, memref<2368xi8>) -> ()
        aie.objectfifo.release @x(Consume, 1)
        %2 = aie.objectfifo.acquire @w_0(Consume, 1) : memref<4096xi8>
        func.call @int8_expand(%2, %buffer_tile_0_2) : (memref<4096xi8>, memref<4096xi8>) -> ()
        aie.objectfifo.release @w_0(Consume, 1)
        %3 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
        func.call @int8_gemm(%3, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c0_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
        aie.objectfifo.release @x(Consume, 1)
        %4 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
        func.call @int8_gemm(%4, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c1_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
        aie.objectfifo.release @x(Consume, 1)
        %5 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
        func.call @int8_gemm(%5, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c2_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
        aie.objectfifo.release @x(Consume, 1)
        %6 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
        func.call @int8_gemm(%6, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c3_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
        aie.objectfifo.release @x(Consume, 1)
        %7 = memref.load %buffer_rtp_0_2[%c0] : memref<16xi32>
        %8 = arith.index_cast %7 : i32 to index
        scf.for %9 = %c0 to %8 step %c1 {
          %10 = aie.objectfifo.acquire @w_0(Consume, 1) : memref<4096xi8>
          func.call @int8_expand(%10, %buffer_tile_0_2) : (memref<4096xi8>, memref<4096xi8>) -> ()
          aie.objectfifo.release @w_0(Consume, 1)
          %11 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
          func.call @int8_gemm(%11, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c0_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
          aie.objectfifo.release @x(Consume, 1)
          %12 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
          func.call @int8_gemm(%12, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c1_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
          aie.objectfifo.release @x(Consume, 1)
          %13 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
          func.call @int8_gemm(%13, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c2_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
          aie.objectfifo.release @x(Consume, 1)
          %14 = aie.objectfifo.acquire @x(Consume, 1) : memref<4096xi8>
          func.call @int8_gemm(%14, %buffer_tile_0_2, %buffer_sums_0_2, %buffer_side_0_2, %c3_i32) : (memref<4096xi8>, memref<4096xi8>, memref<16384xi8>, memref<2368xi8>, i32) -> ()
          aie.objectfifo.release @x(Consume, 1)
        }
        %15 = memref.load %buffer_rtp_0_2[%c1] : memref<16xi32>
        %16 = arith.index_cast %15 : i32 to index
        scf.for %17 = %c0 to %16 step %c1 {
          %18 = aie.objectfifo.acquire @w_0(Consume, 1) : memref<4096xi8>
          func.call @matmul_trailer(%18, %buffer_side_0_2) : (memref<4096xi8>, memref<2368xi8>) -> ()
          aie.objectfifo.release @w_0(Consume, 1)
        }
        %19 = aie.objectfifo.acquire @y_0(Produce, 1) : memref<2048xi8>
        func.call @matmul_finish(%buffer_sums_0_2, %buffer_side_0_2, %19, %c0_i32) : (memref<16384xi8>, memref<2368xi8>, memref<2048xi8>, i32) -> ()
        aie.objectfifo.release @y_0(Produce, 1)
        %20 = aie.objectfifo.acquire @y_0(Produce, 1) : memref<2048xi8>
        func.call @matmul_finish(%buffer_sums_0_2, %buffer_side_0_2, %20, %c1_i32) : (memref<16384xi8>, memref<2368xi8>, memref<2048xi8>, i32) -> ()
        aie.objectfifo.release @y_0(Produce, 1)
        %21 = aie.objectfifo.acquire @y_0(Produce, 1) : memref<2048xi8>
        func.call @matmul_finish(%buffer_sums_0_2, %buffer_side_0_2, %21, %c2_i32) : (memref<16384xi8>, memref<2368xi8>, memref<2048xi8>, i32) -> ()
        aie.objectfifo.release @y_0(Produce, 1)
        %22 = aie.objectfifo.acquire @y_0(Produce, 1) : memref<2048xi8>
        func.call @matmul_finish(%buffer_sums_0_2, %buffer_side_0_2, %22, %c3_i32) : (memref<16384xi8>, memref<2368xi8>, memref<2048xi8>, i32) -> ()
        aie.objectfifo.release @y_0(Produce, 1)
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.runtime_sequence(%arg0: memref<36864xi8>, %arg1: memref<24576xi8>, %arg2: memref<16384xi8>) {
      %c1_i32 = arith.constant 1 : i32
      aiex.npu.rtp_write(@rtp_0_2, 0, %c1_i32) : i32
      aiex.npu.rtp_write(@rtp_0_2, 1, %c1_i32) : i32
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 16384][0, 0, 0, 1]) {id = 0 : i64, metadata = @y_0, issue_token = true} : memref<16384xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][2, 1, 1, 36864][0, 0, 0, 1]) {id = 1 : i64, metadata = @x} : memref<36864xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 24576][0, 0, 0, 1]) {id = 2 : i64, metadata = @w_0} : memref<24576xi8>
      aiex.npu.dma_wait {symbol = @y_0}
    }
  }
}
